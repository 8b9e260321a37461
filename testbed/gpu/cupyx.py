"""See cupy/, beside this."""


def seterr(**_: str) -> None:
    pass
