"""Where data jump, kink or are singular, and what stays continuous there."""
