from tests.support.disk import path, quick_disk  # noqa: F401
