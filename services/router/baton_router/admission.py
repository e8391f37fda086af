"""Who may join a model's queue once it is full. Plain values only."""

from collections.abc import Iterable

from baton.protocol.messages import Claim

# In queue lengths. Without room beyond one tenant's most, that tenant could shut out the others.
MOST_OF_A_TENANT = 1.5
MOST_OF_ALL = 2.0


def has_room(claim: Claim, queued: Iterable[Claim], limit: int) -> bool:
    """Whether fewer than `limit` of the queued sequences would be served before this one.

    Those are the better priorities, and at its own priority its tenant's, each with the turns
    that the other tenants get in between.
    """
    total = own = better = level = 0
    weights = {claim.tenant: claim.weight}
    for other in queued:
        total += 1
        own += other.tenant == claim.tenant
        better += other.priority < claim.priority
        if other.priority == claim.priority:
            level += other.tenant == claim.tenant
            weights.setdefault(other.tenant, other.weight)
    ahead = better + level * sum(weights.values()) / claim.weight
    return ahead < limit and own < MOST_OF_A_TENANT * limit and total < MOST_OF_ALL * limit
