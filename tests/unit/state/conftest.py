from tests.support.disk import path, quick_disk, small_blocks  # noqa: F401
