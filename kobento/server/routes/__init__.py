"""This package has the HTTP routes, and the bodies of the API methods."""
