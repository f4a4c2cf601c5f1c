"""The template, style and charts that the evaluation report and the log report share."""
