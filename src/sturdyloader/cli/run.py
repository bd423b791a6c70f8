"""`sturdyloader run`."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import click

from sturdyloader.platform import lifetime
from sturdyloader.policy import SETTINGS, SWITCH_WORDS, UNDER_RUN, Policy, Setting

_BOOT = str(Path(__file__).with_name("boot"))


def _flag(setting: Setting) -> str:
    return "--" + setting.name.replace("_", "-")


def _option(setting: Setting) -> click.Option:
    text = f"{setting.help} [default: {str(setting.default).lower()}]"
    if isinstance(setting.default, bool):
        names = f"{_flag(setting)}/--no-{_flag(setting)[2:]}"
        return click.Option([names], default=None, help=text)
    return click.Option([_flag(setting)], metavar="VALUE", help=text)


_GROUPS = {  # the others are under the last
    "Speed": "num_workers fetch_threads profile stats_interval log_dir",
    "Bad samples": "on_error max_skipped retries retry_delay",
    "nnU-Net, and repeatable runs": "seed nnunet_checks fast_augmentation",
    "Memory": "memory_limit max_worker_memory ring_memory reuse_memory",
    "Workers that die or hang": "",
}


class _Run(click.Command):
    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        options = {
            str(each.name): each.get_help_record(context) for each in self.get_params(context)
        }
        for title, names in _GROUPS.items():
            rows = [options.pop(name) for name in names.split() or [*filter(SETTINGS.get, options)]]
            with formatter.section(title):
                formatter.write_dl(list(filter(None, rows)))

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Let a switch have a value, as in `--fresh-workers true`, where `true` is no command."""
        switches = {_flag(each) for each in SETTINGS.values() if isinstance(each.default, bool)}
        switches |= {f"--no-{flag[2:]}" for flag in switches}
        own, rest = [], list(args)
        while rest and rest[0].startswith("-") and rest[0] != "--":
            flag, _, value = (given := rest.pop(0)).partition("=")
            if flag not in switches:
                own += [given, *(rest.pop(0) for _ in rest[:1] if "=" not in given)]
                continue
            if not value and len(rest) > 1 and rest[0].lower() in SWITCH_WORDS:
                value = rest.pop(0)
            if value and value.lower() not in SWITCH_WORDS:
                raise click.UsageError(f"{flag} must be true or false, not {value!r}.", context)
            is_on = SWITCH_WORDS.index(value.lower() or "true") % 2 != flag.startswith("--no-")
            own.append(("--" if is_on else "--no-") + flag[2:].removeprefix("no-"))
        return super().parse_args(context, own + rest)


@click.command(
    cls=_Run,
    params=[_option(setting) for setting in SETTINGS.values()],
    context_settings={"allow_interspersed_args": False},
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], **flags: str | bool | None) -> None:
    """Run COMMAND with the stock data loaders replaced, in it and in every Python it starts.

    \b
    Examples:
        sturdyloader run -- python train.py
        sturdyloader run -- nnUNetv2_train 1 3d_fullres 0
    """
    given = {SETTINGS[name]: value for name, value in flags.items() if value is not None}
    try:
        parsed = {each: each.parse(value, _flag(each)) for each, value in given.items()}
        Policy(**{each.name: value for each, value in parsed.items()})
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    environment = os.environ | {each.variable: str(value) for each, value in parsed.items()}
    environment[UNDER_RUN] = "1"
    if (seed := parsed.get(SETTINGS["seed"])) is not None:
        environment.setdefault("PYTHONHASHSEED", str(seed))  # the order of a set of strings
    others = environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = _BOOT + (os.pathsep + others if others else "")
    if command[0].endswith(".py") and os.path.isfile(command[0]) and not _runs_itself(command[0]):
        command = (sys.executable, *command)
    try:
        lifetime.exec_command(command, environment)
    except OSError as error:
        click.echo(f"sturdyloader: cannot run {command[0]!r}: {error.strerror}.", err=True)
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None


def _runs_itself(script: str) -> bool:
    """Its first line may name another interpreter."""
    with contextlib.suppress(OSError), open(script, "rb") as file:
        return file.read(2) == b"#!" and shutil.which(script) is not None
    return False
