"""What a claim asks for, once its policy is looked up; or why that makes no sense."""

from collections.abc import Mapping

from phalanx_launcher.k8s.gang.model import GangClaim, GangRequest, Policy, PolicySpec
from phalanx_train.planner import Layout


def request_of(claim: GangClaim, policies: Mapping[str, Policy]) -> GangRequest | str:
    """The CRDs refuse most of this, but an object may be older than its CRD."""
    if isinstance(spec := claim.spec, str):
        return f"the spec cannot be read: {spec}"
    least, most, layout = spec.nodes.min, spec.nodes.max, Layout(spec.workers_per_node, spec.tp, spec.pp)
    if min(least, layout.slots, layout.tp, layout.pp) < 1 or most < least or spec.spares < 0:
        return "a number in the spec is too small, or nodes.max is below nodes.min"
    if not (sizes := layout.templates(least, most)):
        span = f"{least}" if least == most else f"{least} to {most}"
        return f"{span} nodes of {layout.slots} workers cannot be split by tp {layout.tp} and pp {layout.pp}"
    if spec.policy and spec.policy not in policies:
        return f"there is no TopologyPolicy {spec.policy}"
    if isinstance(policy := policies[spec.policy].spec if spec.policy else PolicySpec(), str):
        return f"TopologyPolicy {spec.policy} cannot be read: {policy}"
    depths = {level: depth for depth, level in enumerate(("", *policy.levels))}
    for level in (policy.alignment, *(reserve.level for reserve in policy.spares)):
        if level not in depths:
            return f"TopologyPolicy {spec.policy} has no level {level}"
    return GangRequest(
        least=sizes[-1],
        most=sizes[0],
        spares=spec.spares + most - sizes[0],  # the pods that no template has a use for
        layout=layout,
        levels=policy.levels,
        depth=depths[policy.alignment],
        reserves=tuple((depths[reserve.level], reserve.nodes) for reserve in policy.spares),
        bind_timeout=spec.bind_timeout_seconds,
    )
