"""The HTTP routes, and the bodies of the API methods."""
