"""For people to look at and listen to: plots, the page, summaries by clock time, and clips."""
