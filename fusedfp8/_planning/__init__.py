"""Which kernel serves a call, and how it covers the card. It is all arithmetic, and needs no GPU."""
