from ml_backend.utils.cache import SizeBoundedCache


def test_get_or_compute_keeps_cache_within_size_limit():
    cache = SizeBoundedCache(10, len)
    for key in ("abcd", "efgh", "ijkl", "far too large"):
        assert cache.get_or_compute(key, key.upper) == key.upper()
    assert [cache.peek(key) for key in ("abcd", "ijkl", "far too large")] == [None, "IJKL", None]
