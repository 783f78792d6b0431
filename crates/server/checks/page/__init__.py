"""Uses the chat page in a browser, against a real server with scripted models. Needs the selenium package."""
