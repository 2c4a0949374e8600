"""This package has the middleware that wraps every route."""
