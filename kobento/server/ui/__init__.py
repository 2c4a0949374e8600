"""The web page: a Gradio app for browsers at `/`."""
