"""Where responses are kept between requests. Nothing here knows what a response says."""
