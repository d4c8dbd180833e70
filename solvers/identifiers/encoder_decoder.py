"""The ConvLSTM cell with peepholes, and the encoder-decoder that is made of it.

See Shi, Chen, Wang, Yeung, Wong and Woo, Advances in Neural Information Processing Systems 28 (2015).
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdsl.solvers.identifiers.layers import SpatialConvolution, TransposedConvolution, zeros

State = tuple[Tensor, Tensor]  # the cell's C and H

_RECURRENT_GAIN = 0.5  # below one, so that an untrained cell forgets, and does not amplify, its state
_FORGET_BIAS = 1  # an untrained cell keeps most of C, which lets gradients reach early steps


class ConvLstm(nn.Module):
    """Shi et al.'s cell. A sequence is (steps * batch, channels, nx, ny), one step after another."""

    def __init__(self, generator: torch.Generator, dimensions: int, width: int, grid: Sequence[int]) -> None:
        """A cell of `width` channels on a `grid` of (nx, ny) points, in one or two `dimensions` of space."""
        super().__init__()
        # Four gates: input, forget, candidate and output. All but the candidate have a peephole on C.
        self.from_input = SpatialConvolution(generator, dimensions, width, 4 * width, gain=1.0)
        self.from_hidden = SpatialConvolution(generator, dimensions, width, 4 * width, gain=_RECURRENT_GAIN)
        self.peepholes = zeros(3, *grid, width)  # channels last, as the features are stored

    def forward(self, sequence: Tensor, steps: int, state: State | None = None) -> tuple[Tensor, State]:
        """The hidden values at every step, and the last state. With no `state` it starts from zero."""
        peep_input, peep_forget, peep_output = self.peepholes.movedim(-1, 1)
        outputs = []
        for gates in self.from_input(sequence).chunk(steps):
            entry, forget, new, output = (gates + self.from_hidden(state[1]) if state else gates).chunk(4, 1)
            if state:
                old = state[0]
                kept = torch.addcmul(forget + _FORGET_BIAS, peep_forget, old).sigmoid() * old
                cell = torch.addcmul(kept, torch.addcmul(entry, peep_input, old).sigmoid(), new.tanh())
            else:
                cell = entry.sigmoid() * new.tanh()
            state = cell, torch.addcmul(output, peep_output, cell).sigmoid() * cell.tanh()
            outputs.append(state[1])
        assert state
        return torch.cat(outputs), state


class EncoderDecoder(nn.Module):
    """Maps (batch, steps, inputs, nx, ny) to as many steps of `outputs`, and also gives its coarsest features.

    With `skips`, each decoder cell starts from its encoder twin's state, and the twin's features are added before a
    ReLU. Without, it is the AE-ConvLSTM, whose last stage is a plain convolution. `widths` start at the full grid.
    """

    def __init__(
        self,
        generator: torch.Generator,
        grid: Sequence[int],
        inputs: int,
        outputs: int,
        widths: Sequence[int],
        skips: bool = True,
        output_gain: float = 0.0,
    ) -> None:
        """Builds a stage for each width after the first. A stage halves the grid, rounding up.

        On the way back, `raisers` double the grid and `mixers` convolve the result. An encoder stage is the twin of the
        decoder stage on the same grid. With no `output_gain`, the untrained network gives zero.
        """
        super().__init__()
        dimensions = len(grid)
        self.skips = skips
        self.grids = [[-(-size // 2**stage) for size in (*grid, 1)[:2]] for stage in range(len(widths))]

        def convolution(before: int, after: int, size: int = 3, stride: int = 1) -> SpatialConvolution:
            return SpatialConvolution(generator, dimensions, before, after, size, stride)

        def cells() -> nn.ModuleList:
            return nn.ModuleList(ConvLstm(generator, dimensions, *item) for item in zip(widths[1:], self.grids[1:]))

        self.encoders = nn.ModuleList(
            nn.Sequential(convolution(before, after, stride=2), nn.ReLU(), convolution(after, after), nn.ReLU())
            for before, after in pairwise([inputs, *widths[1:]])
        )
        self.encoder_cells = cells()
        self.decoder_cells = cells()
        self.raisers = nn.ModuleList(
            TransposedConvolution(generator, dimensions, coarse, fine) if skips or stage else convolution(coarse, fine)
            for stage, (fine, coarse) in enumerate(pairwise(widths))
        )
        self.mixers = nn.ModuleList(convolution(w, w, 3 if stage else 1) for stage, w in enumerate(widths[:-1]))
        self.lift = convolution(inputs, widths[0], 1) if skips else None
        self.last = SpatialConvolution(generator, dimensions, widths[0], outputs, 1, gain=output_gain)

    def forward(self, sequence: Tensor, last_only: bool = False) -> tuple[Tensor, Tensor]:
        """The output sequence, and as features the spatial means of each encoder cell's last hidden state.

        With `last_only` the sequence is its last step, which spares most of the work on the full grid.
        """
        batch, steps = sequence.shape[:2]
        values = sequence.transpose(0, 1).flatten(0, 1).float().contiguous(memory_format=torch.channels_last)
        wanted = slice(-batch if last_only else 0, None)
        twins = [self.lift(values[wanted]) if self.lift else values]
        states = []
        for encoder, cell in zip(self.encoders, self.encoder_cells):
            values, state = cell(encoder(values), steps)
            twins.append(values)
            states.append(state)
        for stage in reversed(range(len(states))):
            values, _ = self.decoder_cells[stage](values, steps, states[stage] if self.skips else None)
            values = values if stage else values[wanted]
            nx, ny = self.grids[stage]
            if not (self.skips or stage):
                values = functional.interpolate(values, (nx, ny))
            values = self.mixers[stage](self.raisers[stage](values)[:, :, :nx, :ny].relu())
            values = (values + twins[stage] if self.skips else values).relu()
        features = torch.cat([hidden.mean((2, 3)) for _, hidden in states], 1)
        return self.last(values).unflatten(0, (-1, batch)).transpose(0, 1), features
