from ways import way  # noqa: F401
