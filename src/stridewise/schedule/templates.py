"""Picks the template that schedules a group."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from stridewise.fusion.groups import Group
from stridewise.fusion.nest import Buffer, Terms
from stridewise.schedule.build import Assembler
from stridewise.schedule.canonical import canonicalise
from stridewise.schedule.chain import assemble_chain
from stridewise.schedule.cpu_outline import CpuOutline
from stridewise.schedule.gpu_outline import GpuOutline
from stridewise.schedule.launch import Launch
from stridewise.schedule.matmul.build import assemble_matmul
from stridewise.schedule.product import assemble_products
from stridewise.targets import Target


def schedule(terms: Terms, group: Group, escaping: Collection[Buffer], target: Target, tma: str) -> Launch:
    """Schedule a group, after those that it reads from. Temporaries that don't escape stay on chip.

    TMA has not been timed against ordinary loads, so "auto" chooses it only to feed tensor cores.
    """
    group, gpu = canonicalise(terms, group, target), target.gpu
    if not gpu:
        return (
            assemble_products(terms, group, escaping, target)
            or assemble_chain(terms, group, escaping, target)
            or Assembler(CpuOutline(group, escaping, target)).launch()
        )
    if launch := assemble_matmul(terms, group, escaping, gpu, tma != "never"):
        return launch
    launch = Assembler(GpuOutline(group, escaping, gpu, gpu.has_tma and tma == "always")).launch()
    if launch.maps:
        return replace(launch, fallback=Assembler(GpuOutline(group, escaping, gpu, False)).launch())
    return launch
