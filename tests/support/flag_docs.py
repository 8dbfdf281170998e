"""Makes docs/flags.md from the declared options and the table of vLLM's. Run it after changing either."""

from pathlib import Path

from snugllm._cli.flags import shown_default
from snugllm._cli.parsing import flag
from snugllm._config.declaration import Options, declared
from snugllm._config.options import EngineOptions, PromptOptions
from snugllm._config.vllm_options import ALIASES, ROWS, TABLE
from snugllm._server.options import ServerOptions

PAGE = Path(__file__).resolve().parents[2] / "docs" / "flags.md"
OURS = declared(EngineOptions) | declared(ServerOptions)

TEXT = """\
# Flags

<!-- Made by tests/support/flag_docs.py. -->

`snugllm serve` takes all of these, on the [command line or in a file](cli.md). [`LLM`](python-api.md)
takes the engine's as keywords, with underscores and plain numbers, and also {shared}.

## Engine

{engine}

## Server

{server}

## vLLM's flags

Every flag of `vllm serve` and argument of `vllm.LLM` in vLLM 0.32 is in one of three classes, as are
older ones that scripts still use. Any other is refused by name, and one error names all faults.

| Class | Flags |
|---|---|
| They work, and are listed above | {works} |
| [They have no effect](#no-effect) | {skipped_count} |
| [They are refused](#refused) | {refused_count} |

These are other spellings: {aliases}.

### No effect

These tune machinery that snugllm does not have, and cannot change an answer or a guarantee.
It starts, and says so in one line. `LLM` treats {server_only} so too.

{skipped}

### Refused

These would change answers or safety. A switch that is off, an empty value and the values in brackets ask
for nothing, and pass.

{refused}
"""


def page():
    def count(refused):
        return sum(row.refused == refused and name.isidentifier() for name, row in rows.items())

    rows = {name: row for name, row in ROWS.items() if name not in OURS}
    return TEXT.format(
        shared=" and ".join(f"`{name}`" for name in declared(PromptOptions)),
        engine=options_table(EngineOptions),
        server=options_table(ServerOptions),
        works=len(TABLE["works"]) + len(ALIASES),
        skipped_count=count(False),
        refused_count=count(True),
        aliases=", ".join(f"`{flag(alias)}` for `{flag(name)}`" for alias, name in ALIASES.items()),
        server_only=", ".join(f"`{name}`" for name in TABLE["server_only"]),
        skipped=rows_table("Why", {name: row for name, row in rows.items() if not row.refused}),
        refused=rows_table("What to do", {name: row for name, row in rows.items() if row.refused}),
    )


def options_table(cls):
    lines = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for name, option in declared(cls).items():
        lines.append(option_line(name, option))
        if issubclass(option.kind, Options):
            lines += [option_line(f"{name}.{key}", inner) for key, inner in declared(option.kind).items()]
    return "\n".join(lines)


def option_line(name, option):
    spellings = ", ".join(f"`{word}`" for word in (flag(name), option.short) if word)
    default = f"`{shown}`" if (shown := shown_default(option)) else ""
    choices = f". One of {', '.join(f'`{choice}`' for choice in option.choices)}" if option.choices else ""
    return f"| {spellings} | {default} | {option.help}{choices} |"


def rows_table(heading, rows):
    groups = {}
    for name, row in sorted(rows.items()):
        harmless = f" [{', '.join(map(str, row.harmless))}]" if row.harmless else ""
        groups.setdefault(row.why, []).append(f"`{flag(name)}`{harmless}")
    lines = [f"| {', '.join(names)} | {why} |" for why, names in groups.items()]
    return "\n".join([f"| Flags | {heading} |", "|---|---|", *lines])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
