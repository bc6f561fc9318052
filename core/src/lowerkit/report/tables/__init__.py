"""The tables of the page. Each module answers one question, with its rows in the order of the answer."""
