"""The audit: does an answer satisfy the statement as it was written?"""
