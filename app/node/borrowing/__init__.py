"""The node's part in borrowing: pairing with lenders, attachments, and the panel's figures."""
