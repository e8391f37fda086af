"""Installs each client under .tools/clients. `python -m tests.clients.installs` gets the agents.

A Python client sees the packages of .venv, so that torch is not downloaded again, but cannot
change them.
"""

import subprocess
import sys
import sysconfig

from tests.support.servers import ROOT

FROM_PYPI = {
    "schemathesis": "schemathesis==4.32.5",
    "langchain": "langchain-openai==1.8.11",
    "lm_eval": "lm_eval[api,hf]==0.4.13",
    "guidellm": "guidellm==0.8.1",
    "openai-agents": "openai-agents==0.28.0",
}
FROM_NPM = {
    "codex": "@openai/codex@0.177.3",
    "claude": "@anthropic-ai/claude-code@2.1.358",
    "opencode": "opencode-ai@1.19.5",
}


def programs(client):
    """The folder of the client's programs."""
    folder, requirement = ROOT / ".tools/clients" / client, (FROM_PYPI | FROM_NPM)[client]
    installed = folder / "installed"
    if not installed.is_file() or installed.read_text() != requirement:
        if client in FROM_NPM:
            flags = ["--prefix", folder, "--no-audit", "--no-fund", "--save-exact"]
            subprocess.run(["npm", "install", *flags, requirement], check=True)
        else:
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            (packages,) = folder.glob("lib/*/site-packages")
            (packages / "baton-venv.pth").write_text(sysconfig.get_path("purelib"))
            subprocess.run([folder / "bin/pip", "install", "--quiet", requirement], check=True)
        installed.write_text(requirement)
    return folder / ("node_modules/.bin" if client in FROM_NPM else "bin")


if __name__ == "__main__":
    for agent in *FROM_NPM, "openai-agents":
        programs(agent)
