"""Models in which a probit decides each row's regime, and its error is correlated with the outcome's."""
