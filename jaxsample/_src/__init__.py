"""The implementation. Each folder imports only from those before it in this list.

backend, checks, numerics, inputs, algorithms, sampling, markov, token_decoding.
"""
