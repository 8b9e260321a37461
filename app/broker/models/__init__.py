"""Leases that serve a language model: from llama-server in the sandbox, or from a server of the owner's."""
