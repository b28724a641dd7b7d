"""`rankfold compile`."""

from rankfold.cli.console import progress, say


def command() -> None:
    """Compile every kernel now, in about a minute, so that no first use waits. For building images."""
    from rankfold.kernels.cpu.signatures import listed, precompile

    pairs = listed()
    with progress("Compiling", len(pairs)) as advance:
        for kernel, signature in pairs:
            precompile(kernel, signature)
            advance()
    say(f"{len(pairs)} kernels are ready in {kernel.stats.cache_path}.")
