"""The command line, the API client, the demo and the study runner."""
