"""Load tests for any OpenAI-compatible server, and a simulator that sizes a Baton fleet."""
