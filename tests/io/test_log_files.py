import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io

import dcontrol as dc

N = 40
T = np.arange(N) * 0.5
U = np.round(np.random.default_rng(0).normal(size=N), 2)
Y = np.round(1000 + 30 * np.sin(T), 4)
ROWS = [f"{t},{u},{y:.4f}" for t, u, y in zip(T, U, Y, strict=True)]
BODY = "\n".join(ROWS) + "\n"
CLEAN = "time,volts,speed\n" + BODY
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(text, **keywords):
        path = tmp_path / "log.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return dc.read_log(
            path, **{"inputs": "volts", "outputs": "speed", "time": "time"} | keywords
        )

    return read


def table(stamps, name="time", u=U, y=Y):
    rows = zip(stamps, u, y, strict=True)
    return f"{name},volts,speed\n" + "".join(f"{t},{u},{y}\n" for t, u, y in rows)


def changed(row, line):
    return CLEAN.replace(ROWS[row], line)


def assert_clean(log, dt=0.5, rows=N):
    assert log.dt == pytest.approx(dt, rel=1e-12)
    np.testing.assert_array_equal(log.u[:, 0], U[:rows])
    np.testing.assert_array_equal(log.y[:, 0], Y[:rows])


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   ").replace("\n", "\n  "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "decimal commas": GERMAN,
    "decimal commas between spaces": GERMAN.replace(";", " "),
    "thousands": GERMAN.replace(";10", ";1.0"),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.split()),
    "spelling": " Time , VOLTS ,Speed (rpm)\n" + BODY,
    "title": "Rig 3, run 2, Monday\n\nRate,2\nDate,2024-01-02,10:00\n" + CLEAN,
    "groups and units": ",drive,\ntime,volts,speed\ns,V,1\n" + BODY,
    "blank rows": changed(7, "\n,,\n  \n" + ROWS[7]) + ",,\n\n",
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "comments": "# rig 3\n" + changed(7, "# valve, opened\n" + ROWS[7]),
    "commented header": "# time volts speed\n" + BODY.replace(",", " "),
    "units between spaces": "time (s) volts (V) speed (rpm)\n" + BODY.replace(",", " "),
    "notes": "time,volts,speed,note\n" + BODY.replace(ROWS[3], ROWS[3] + ',"a, b"'),
    "row written twice": changed(7, ROWS[7] + "\n" + ROWS[7]),
    "newest first": "time,volts,speed\n" + "\n".join(ROWS[::-1]) + "\n",
    "no last line end": CLEAN.rstrip(),
    "part of a last line": CLEAN + "20.0,0.",
    "typographic minus": CLEAN.replace("-", "\u2212"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form):
    assert_clean(read(SAVED[form]))
    by_index = read(SAVED[form], inputs=[1], outputs=2, time=0)
    assert_clean(by_index)
    assert by_index.inputs[0].lower().startswith("volts")


def test_names_are_the_files_own(read):
    log = read(SAVED["spelling"], cost="speed")
    assert (log.inputs, log.outputs) == (("VOLTS",), ("Speed (rpm)",))
    np.testing.assert_array_equal(log.cost, Y)
    log = read(BODY, inputs=1, outputs=-1, time=None, dt=0.5)
    assert (log.inputs, log.outputs) == (("u0",), ("y0",))
    assert_clean(log)
    assert_clean(read("0,1,2\n" + BODY, inputs=1, outputs=2, time=None, dt=0.5))


def dates(form, start="2024-01-31 23:59:50", step="500ms"):
    return pd.date_range(start, periods=N, freq=step).strftime(form)


@pytest.mark.parametrize(
    ("stamps", "name", "dt"),
    [
        (T * 1000, "Time (ms)", 0.5),
        (T * 1000, "timeMs", 0.5),
        (T * 1e6, "t [\u00b5s]", 0.5),
        (T, "t_min", 30),
        (T, "hours", 1800),
        (1_700_000_000_000_000_000 + 1000 * np.arange(N), "stamp_ns", 1e-6),
        (1.7e9 + T / 50, "stamp", 0.01),
        (dates("%Y-%m-%dT%H:%M:%S.%f+01:00"), "t", 0.5),
        (dates("%d.%m.%Y %H:%M:%S.%f"), "t", 0.5),
        (dates("%m/%d/%y %I:%M:%S.%f %p"), "t", 0.5),
        (dates("%d %b %Y %H:%M", step="1min", start="2024-01-31 23:50"), "t", 60),
        (dates("%d/%m/%Y %H:%M:%S.%f", start="2024-02-01"), "t", 0.5),
        (dates("%H:%M:%S.%f"), "t", 0.5),
    ],
)
def test_time_is_read_in_its_own_unit(read, stamps, name, dt):
    assert_clean(read(table(stamps, name), time=0), dt)


def test_a_row_of_units_sets_the_time_unit(read):
    assert_clean(read("time,volts,speed\nmin,V,rpm\n" + BODY), 30)
    assert_clean(read("time,volts,speed\n[ms],[V],[rpm]\n" + BODY, time=0, inputs=1), 5e-4)


@pytest.mark.parametrize(
    ("text", "message", "fix"),
    [
        (
            table(dates("%d/%m/%Y %H:%M:%S.%f", "2024-02-01 23:59:50")),
            "Line 22.*02/02/2024.*day_first",
            {"day_first": True},
        ),
        (table(1.7e12 + 1000 * T), "Line 2.*since 1970.*time_unit", {"time_unit": "ms"}),
        (table(T, "time (ticks)"), "Line 2.*ticks.*time_unit", {"time_unit": "s"}),
        (CLEAN.encode("utf-16"), "Line 1.*enc", {"encoding": "utf-16"}),
    ],
    ids=["date", "epoch", "ticks", "encoding"],
)
def test_a_keyword_settles_what_is_ambiguous(read, text, message, fix):
    with pytest.raises(dc.InputError, match=message):
        read(text)
    assert_clean(read(text, **fix))


def test_a_comma_before_three_digits_is_not_guessed(read):
    text = "time;volts;speed\n0;1;1,234\n1;2;5,678\n"
    with pytest.raises(dc.InputError, match=r"Line 2, column 'speed': '1,234'.*decimal="):
        read(text)
    assert read(text, decimal=",").y[0, 0] == 1.234
    assert read(text, decimal=".").y[0, 0] == 1234


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (changed(7, "3.5,0.1,oops"), "Line 9, column 'speed': 'oops' is not a number"),
        (changed(0, "0,oops,1000"), "Line 2, column 'volts'"),
        (changed(7, "#REF!,0.1,3"), "Line 9, column 'time'"),
        (changed(7, "3.5,inf,3"), "Line 9.*infinite"),
        (changed(7, "3.5,1000"), "Line 9 has 2 cells"),
        (changed(7, "3.5,0,1,1000"), "Line 9 has 4 cells"),
        (changed(7, '3.5,"0.1,1000'), "Line 9 opens a quote"),
        (changed(7, "1.2,0.1,1000"), "Line 9: time runs backwards"),
        (changed(7, "3.0,0.1,1000"), "Line 9: the time stamp repeats"),
        (CLEAN + "1e9,0,0\n", "Line 42: time jumps"),
        (CLEAN + CLEAN, "Line 42"),
        (CLEAN[:-4], "Line 41.*cut short"),
        (CLEAN.replace(".", ","), "Line 2 has 6 cells.*line 1 has 3"),
        (table(45000 + T / 43200), "Line 2.*counts days"),
        (table(dates("%M:%S", step="1s")), "Line 2.*time_unit"),
        (CLEAN.replace("speed", "rate"), "'speed', but the columns are 'time', 'volts', 'rate'"),
        (CLEAN.replace("speed", "volts"), "fits each of the columns"),
        (table(T, y=[""] * N), "'speed' has no values"),
        (BODY, "no header"),
        ("time,volts,speed\n", "no rows"),
        ("", "empty"),
    ],
    ids=lambda value: value[:30] if "\n" not in value else "",
)
def test_a_fault_is_named_with_its_line(read, text, message):
    with pytest.raises(dc.InputError, match=message):
        read(text)


def test_bad_arguments_are_named(read, tmp_path):
    for keywords, message in [
        ({"time": None}, "Give `time`"),
        ({"inputs": 3}, "0 to 2"),
        ({"inputs": "speed"}, "again in `outputs`"),
        ({"dt": 1e-9}, "does not suit"),
    ]:
        with pytest.raises(dc.InputError, match=message):
            read(CLEAN, **keywords)
    with pytest.raises(dc.InputError, match="cannot be read"):
        dc.read_log(tmp_path / "none.csv", inputs=0, outputs=1, dt=1)
    with pytest.raises(dc.InputError, match="Line 9 has only empty cells"):
        read(changed(7, ",,"), time=None, dt=0.5)


@pytest.mark.parametrize("jitter", [0, 0.02, 0.2])
def test_jitter_keeps_rows_paired_and_gaps_are_masked(read, jitter):
    t = T + 0.5 * jitter * np.append(0, np.random.default_rng(1).uniform(-1, 1, N - 1))
    y = (2 * t).astype(object)
    y[5] = ""
    kept = np.setdiff1d(np.arange(N), [12, 20, 21, 22])
    log = read(table(t[kept], u=U[kept], y=y[kept]))
    assert log.dt == 0.5
    np.testing.assert_array_equal(log.u[kept, 0], U[kept])
    assert np.flatnonzero(np.isnan(log.u)).tolist() == [12, 20, 21, 22]
    assert np.flatnonzero(np.isnan(log.y)).tolist() == [5, 12, 20, 21, 22]
    np.testing.assert_allclose(log.y[24:-1, 0], 2 * T[24:-1], atol=1e-9)


def test_dt_resamples(read):
    fine = read(changed(7, ""), dt=0.25)
    np.testing.assert_array_equal(fine.u[:14, 0], np.repeat(U[:7], 2))
    np.testing.assert_allclose(fine.y[:13, 0], np.interp(fine.t[:13], T, Y))
    assert np.flatnonzero(np.isnan(fine.y)).tolist() == [13, 14, 15]
    assert np.flatnonzero(np.isnan(fine.u)).tolist() == [14, 15]
    np.testing.assert_array_equal(read(CLEAN, dt=1.5).y[:, 0], Y[::3])
    assert read(changed(7, ""), max_gap=1).y[7, 0] == pytest.approx((Y[6] + Y[8]) / 2)


def test_marks_of_missing_values(read):
    log = read(changed(7, "3.5,ERR,-999").replace(ROWS[9], "4.5,n/a,NaN"), missing=["ERR", -999])
    assert np.flatnonzero(np.isnan(log.u)).tolist() == [7, 9]
    assert np.flatnonzero(np.isnan(log.y)).tolist() == [7, 9]


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
def test_named_arrays(tmp_path, suffix):
    path = tmp_path / f"log{suffix}"
    arrays = {"t": T, "u": U[:, None], "y": np.stack([Y, -Y]), "short": T[:5], "gain": 2.0}
    np.savez(path, **arrays) if suffix == ".npz" else scipy.io.savemat(path, arrays)
    log = dc.read_log(path, inputs="U", outputs="y", time="t")
    assert_clean(log)
    assert (log.inputs, log.outputs) == (("u",), ("y[0]", "y[1]"))
    assert_clean(dc.read_log(path, inputs=1, outputs="y[0]", dt=0.5))
    with pytest.raises(dc.InputError, match="lengths do not match"):
        dc.read_log(path, inputs="u", outputs="short", dt=1)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(dc.InputError, match="damaged"):
        dc.read_log(path, inputs="u", outputs="y", dt=1)


def test_pickled_arrays_are_not_loaded(tmp_path):
    np.savez(tmp_path / "log.npz", u=U, y=Y, notes=np.array([{}, {}]))
    assert_clean(dc.read_log(tmp_path / "log.npz", inputs="u", outputs="y", dt=0.5))
    with pytest.raises(dc.InputError, match="object"):
        dc.read_log(tmp_path / "log.npz", inputs="u", outputs="notes", dt=0.5)


@pytest.mark.skipif("DCONTROL_REFERENCE_DATA" not in os.environ, reason="needs the reference data")
def test_measured_logs():
    folder = Path(os.environ["DCONTROL_REFERENCE_DATA"]) / "logs"
    tanks = dc.read_log(folder / "cascaded_tanks.csv", inputs="uEst", outputs="yEst", dt=4)
    raw = np.loadtxt(folder / "cascaded_tanks.csv", delimiter=",", skiprows=1, usecols=(0, 2))
    np.testing.assert_array_equal(np.hstack([tanks.u, tanks.y]), raw)
    for name, skip, u, y in [
        ("tclab_two_heaters.txt", 1, [1, 2], [3, 4]),
        ("tclab_step.csv", 0, [1], [2]),
    ]:
        log = dc.read_log(folder / name, inputs=u, outputs=y, time=0)
        raw = np.loadtxt(folder / name, delimiter=",", skiprows=skip)
        assert log.dt == pytest.approx(np.diff(raw[:, 0]).mean(), rel=5e-4)
        np.testing.assert_array_equal(log.u, raw[:, u])
        np.testing.assert_allclose(
            log.y[:, 0], np.interp(log.t, raw[:, 0], raw[:, y[0]]), atol=1e-4
        )
