"""Moving a sequence or a cached prefix to another worker over NIXL."""
