"""The web page is a Gradio app, which browsers get at `/`."""
