"""Who calls: the keys file, and what each tenant may use."""
