"""The forms of a report. Host names and errors are other people's text, and stay text in each."""
