from baton_launcher.cli import main

main()
