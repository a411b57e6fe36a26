from flopcli import Totals


def count(model, plan):
    """The 2N rule: one MAC for each parameter and sample."""
    with model.lend(plan, real=False) as (module, _args, _kwargs):
        params = sum(weight.numel() for weight in module.parameters())
    return Totals(macs=params * plan.batch, params=params)


def mystery_macs(op):
    return 3 * op.inputs[0].numel
