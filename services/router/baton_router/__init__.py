"""The router: the HTTP API, the view of the fleet, and placement. It never loads torch."""
