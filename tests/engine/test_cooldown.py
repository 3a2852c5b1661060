from phalanx_train.engine.client import HealthCooldown


def test_a_node_that_is_sick_only_under_load_rests_longer_each_time():
    node, now = HealthCooldown(first_cooldown=10), 0
    for rest in (10, 40, 160):
        assert node.judge("hot", True, now) == "hot"
        assert node.judge("", True, now + 1) == node.judge("", False, now + rest) == "hot"
        now += rest + 1
        assert node.judge("", False, now) == ""
    node.judge("hot", True, now := now + 4000)
    assert node.judge("", False, now) == "hot" and node.judge("", False, now + 10) == ""


def test_a_spare_is_well_as_soon_as_its_probes_pass():
    node = HealthCooldown(first_cooldown=10)
    assert [node.judge(finding, False, 5) for finding in ("down", "")] == ["down", ""]
