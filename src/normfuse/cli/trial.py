def trial() -> None:
    pass
