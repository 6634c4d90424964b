"""A typed client for both sites' REST APIs."""
