"""`rawa fit`."""

import sys
from argparse import Namespace

from rawa_accel._utils.messages import escape_unprintable, silence_stream
from rawa_accel.cli._console import print_warning, spell_flags
from rawa_accel.cli._paths import resolve_output
from rawa_accel.io import check_model_output
from rawa_accel.pipeline import fit_pipeline, save_pipeline
from rawa_accel.pipeline._inputs import InputOptions


def run_fit(options: Namespace) -> None:
    """Fit a model, print its summary on stdout, and save it."""
    print_errors = []

    def report(line: str) -> None:
        try:
            print(escape_unprintable(spell_flags(line)), flush=True)
        except OSError as error:  # A closed pipe (`| head`) or a full log must not cost the model.
            silence_stream(sys.stdout)
            print_errors.append(error)

    keywords = dict(vars(options))
    output = resolve_output(keywords.pop("output"), options.data, ".rawa")
    check_model_output(output, [options.data, *InputOptions.from_mapping(keywords).list_files()])
    model = fit_pipeline(**keywords, report=report, warn=print_warning)
    if options.pssm_dir:  # It holds no file for a new protein, so the model need not name it.
        model[0].set_params(pssm_dir=None)
    save_pipeline(output, model)
    report(f"Wrote {output}.")
    if print_errors:
        raise print_errors[0]
