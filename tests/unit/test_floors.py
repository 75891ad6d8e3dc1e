from tests.support.floors import floors


def test_every_dependency_has_a_floor():
    assert "ray" in floors()
    assert [name for name, version in floors().items() if not version] == []
