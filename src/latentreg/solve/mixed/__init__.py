"""The likelihood of rows that share normal random effects.

A group has standard normal effects b, and each row's mean is x'beta + a'b. Each of the row's loadings a is a predictor
like any other, so the effects z'u, with u = F b, have the loadings a = F'z, and F is their covariance's root.
"""
