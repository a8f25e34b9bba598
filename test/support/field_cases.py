"""Small models with state, data-dependent shapes, complex numbers, loops or unusual inputs.

``CASES[name]()`` returns ``(model, calls)``, where ``calls`` is a list of argument tuples.
Compile ``model.eval()`` on ``calls[0]``, then make every call in order. The right answer is
what a deep copy of the model, taken before any call, gives in eager PyTorch for the same
sequence, within ``rtol=1e-4, atol=1e-4``. Some models keep state between calls. Weights and
inputs are drawn from PyTorch's global generator, so seed it for repeatable values.
"""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Net(nn.Module):
    """A module made of a function ``run(module, *args)`` and named parts."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            if isinstance(part, torch.Tensor):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *args):
        return self.run(self, *args)


def draws(count, *shape):
    return [(torch.randn(*shape),) for _ in range(count)]


def streaming_conv_cache():
    """Each chunk sees the last frames of the chunk before it."""

    def run(m, x):
        joined = torch.cat([m.tail, x], -1)
        m.tail.copy_(joined[..., -2:])
        return m.conv(joined).relu()

    return Net(run, conv=nn.Conv1d(3, 4, 3), tail=torch.zeros(1, 3, 2)), draws(3, 1, 3, 6)


def python_step_counter():
    """The position embedding advances by one row with every call."""

    def run(m, x):
        y = m.proj(x) + m.table[m.step]
        m.step += 1
        return y

    return Net(run, proj=nn.Linear(4, 4), table=torch.randn(16, 4), step=0), draws(3, 2, 4)


def state_starts_as_none():
    """The hidden state of one call is the initial state of the next."""

    def run(m, x):
        m.hidden = m.cell(x, m.hidden)
        return m.hidden * 2

    return Net(run, cell=nn.GRUCell(3, 5), hidden=None), draws(3, 2, 3)


def boxes_above_threshold():
    """Only rows with a positive score come back, and there may be none."""

    def run(m, boxes, scores):
        keep = scores > 0
        return m.refine(boxes)[keep], scores[keep]

    scores = [torch.randn(9), torch.randn(9), -torch.ones(9)]
    return Net(run, refine=nn.Linear(4, 4)), [(torch.randn(9, 4), s) for s in scores]


def masked_add_in_place():
    """Rows picked by a mask get a vector added, and the shape stays fixed."""

    def run(m, x, kind):
        y = m.proj(x)
        y[kind == 2] += m.marker
        return y

    calls = [(torch.randn(2, 5, 3), torch.randint(3, (2, 5))) for _ in range(3)]
    return Net(run, proj=nn.Linear(3, 4), marker=torch.randn(4)), calls


def constant_mask_with_index():
    """A mask held in a buffer pairs its true rows with a list of columns."""

    def run(m, x):
        return x.tanh()[m.rows, m.columns]

    rows = torch.tensor([True, False, True, True])
    return Net(run, rows=rows, columns=torch.tensor([4, 0, 2])), draws(2, 4, 5)


def packed_bidirectional_lstm():
    """Padding never reaches the state, whatever the lengths of a call are."""

    def run(m, x, lengths):
        out, (h, _) = m.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(out, total_length=x.shape[0])[0], h

    calls = [(torch.randn(6, 3, 4), torch.tensor(n)) for n in ([2, 6, 4], [5, 1, 3])]
    return Net(run, rnn=nn.LSTM(4, 5, bidirectional=True)), calls


def stft_log_power():
    """A real waveform gives real features through a complex spectrogram."""

    def run(m, wave):
        spec = torch.stft(wave, 32, 8, window=m.window, return_complex=True)
        return m.mix((spec.abs().square() + 1).log().transpose(1, 2))

    return Net(run, window=torch.hann_window(32), mix=nn.Linear(17, 6)), draws(2, 1, 128)


def istft_vocoder_head():
    """Predicted magnitudes and phases are turned back into a waveform."""

    def run(m, x):
        size, phase = m.head(x).chunk(2, 1)
        return torch.istft(torch.polar(size.exp(), phase), 16, 4, window=m.window)

    return Net(run, head=nn.Conv1d(4, 18, 1), window=torch.hann_window(16)), draws(2, 1, 4, 10)


def fourier_channel_mixing():
    """Channels are mixed in the frequency domain, and the image that comes back is real."""

    def run(m, x):
        spec = torch.fft.rfftn(x, dim=(2, 3), norm="ortho")
        real, imag = m.mix(torch.cat([spec.real, spec.imag], 1)).chunk(2, 1)
        return torch.fft.irfftn(torch.complex(real, imag), x.shape[2:], (2, 3), "ortho")

    return Net(run, mix=nn.Conv2d(4, 4, 1)), draws(2, 1, 2, 8, 8)


def dataclass_input():
    """A plain dataclass of tensors and options is accepted as an argument."""

    @dataclass
    class Request:
        features: torch.Tensor
        gain: float

    def run(m, request):
        return m.proj(request.features) * request.gain

    return Net(run, proj=nn.Linear(4, 3)), [(Request(torch.randn(2, 4), g),) for g in (0.5, 2.0)]


def optional_argument():
    """An argument may be None, a tensor, or left to its default."""

    half = torch.full((3,), 0.5)

    def run(m, x, shift=half):
        return m.proj(x) if shift is None else m.proj(x) - shift

    x = torch.randn(2, 4)
    return Net(run, proj=nn.Linear(4, 3)), [(x, None), (x, torch.randn(3)), (x,)]


def while_loop_until_small():
    """The loop runs as often as the values of each call require."""

    def run(m, x):
        return torch.while_loop(
            lambda n, v: v.abs().max() > 1,
            lambda n, v: (n + 1, v * 0.5),
            (torch.zeros((), dtype=torch.int64), x),
        )

    return Net(run), [(torch.randn(5) * s,) for s in (10, 0.1, 100)]


def cond_on_item():
    """A number read with item() picks the branch anew in every call."""

    def run(m, x, mode):
        return torch.cond(mode.item() == 3, lambda v: v.exp(), lambda v: v.neg(), (x,))

    return Net(run), [(torch.randn(2, 3), torch.tensor(k)) for k in (3, 1, 3)]


CASES = {
    "streaming_conv_cache": streaming_conv_cache,
    "python_step_counter": python_step_counter,
    "state_starts_as_none": state_starts_as_none,
    "boxes_above_threshold": boxes_above_threshold,
    "masked_add_in_place": masked_add_in_place,
    "constant_mask_with_index": constant_mask_with_index,
    "packed_bidirectional_lstm": packed_bidirectional_lstm,
    "stft_log_power": stft_log_power,
    "istft_vocoder_head": istft_vocoder_head,
    "fourier_channel_mixing": fourier_channel_mixing,
    "dataclass_input": dataclass_input,
    "optional_argument": optional_argument,
    "while_loop_until_small": while_loop_until_small,
    "cond_on_item": cond_on_item,
}
