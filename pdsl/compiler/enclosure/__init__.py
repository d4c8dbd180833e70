"""What interval enclosures decide about an expression: its signs and zeros, and what lies between nodes."""
