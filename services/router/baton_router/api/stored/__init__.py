"""The routes under /v1/responses, and what lets a response outlive its request."""
