"""A drafter guesses a sequence's next tokens, and one step checks them all.

A guess is kept only where it equals the token that is drawn anyway, so it never changes a text or a log-probability.
"""
