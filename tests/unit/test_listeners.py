"""A listener's error stays its own."""

from prometheus_client import REGISTRY

from gresgate.runtime.listeners import Listeners


def errors():
    return REGISTRY.get_sample_value("gresgate_reconcile_errors_total", {"loop": "listener"}) or 0


async def test_a_listener_that_raises_is_logged_and_counted_and_the_others_still_hear(caplog):
    def broken(change):
        raise KeyError(change)

    listeners, earlier, later, before = Listeners(), [], [], errors()
    async with listeners.adding(earlier.append), listeners.adding(broken), listeners.adding(later.append):
        listeners.notify("first")
        listeners.notify("second")
    listeners.notify("when all have left")
    assert earlier == later == ["first", "second"]
    assert errors() == before + 2
    assert [record.exc_info[1].args for record in caplog.records] == [("first",), ("second",)]
    assert "broken failed" in caplog.text
