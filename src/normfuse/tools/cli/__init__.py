"""The `normfuse` command."""

import typer

from normfuse.tools.cli import bench, check, info, trial

app = typer.Typer(
    help="Fused LayerNorm and RMSNorm for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("info")(info.info)
app.command("check")(check.check)
app.command("bench")(bench.bench)
app.command("try")(trial.trial)
