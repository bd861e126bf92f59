"""Fixtures for tests that save checkpoints in one process."""

import os

import pytest

from mpirpc.checkpoint._format import commit, safetensors


@pytest.fixture(autouse=True)
def quick_disk(monkeypatch):
    """No test here cuts the power, and thousands of flushes would take minutes."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(commit, "VISIBLE_WITHIN", 0)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(safetensors, "BLOCK_BYTES", 48)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"
