"""One record for every request, and the log line, metrics and spans that are made from it."""
