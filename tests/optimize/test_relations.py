import pytest

from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.optimize.regularizers import check_names
from fedmocha.tables.relations import read_assignment, read_graph
from support.objectives import given_omega
from support.tables import workbook

LAPLACIAN = [[1.5, -1.5, 0], [-1.5, 3.5, -2], [0, -2, 2]]


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / "relations.csv"
        path.write_text(text.replace("/", "\n") + "\n")
        return path

    return save


@pytest.mark.parametrize(
    ("text", "omega"),
    [
        ("source,target,weight/a,b,1.5/b,c,2", LAPLACIAN),
        ("a,b,1.5/b,c,2/c,b,2", LAPLACIAN),
        ("Our sensors;;//Weight;To;From;Note/1,5;a;b;near/2;b;c;", LAPLACIAN),
        ("left,right,weight/a,b,1.5/b,c,2", LAPLACIAN),
        ("a,b/b,c", [[1, -1, 0], [-1, 2, -1], [0, -1, 1]]),
        (",a,b,c/a,1.5,-1.5,0/b,-1.5,3.5,-2/c,0,-2,2", LAPLACIAN),
        ("device,c,b,a/a,0,1,2/b,0,3,1/c,4,0,0", [[2, 1, 0], [1, 3, 0], [0, 0, 4]]),
        ("a,b,c,name/2,1,0,a/1,3,0,b/0,0,4,c", [[2, 1, 0], [1, 3, 0], [0, 0, 4]]),
        ("a,b,c/2,1,0/1,3,0/0,0,4", [[2, 1, 0], [1, 3, 0], [0, 0, 4]]),
        ("a;b;c/2,5;1;0/1;3;0/0;0;4", [[2.5, 1, 0], [1, 3, 0], [0, 0, 4]]),
    ],
)
def test_a_graph_is_read_from_edges_or_a_matrix(saved, text, omega):
    job = Job(regularizer="graph", graph=read_graph(saved(text)))
    assert given_omega(job, ["a", "b", "c"]).tolist() == omega


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",a,b/a,1,0.5/b,0.2,1", "not symmetric: it has 0.5 for 'a' and 'b', but 0.2"),
        (",a,b/a,0,1/b,1,0", "not positive semidefinite"),
        (",a,b/a,1,0/c,0,1", "no row for 'b'"),
        ("a,a/1,0/0,1", "names 'a' more than once"),
        ("a,b,1/b,a,2", "not symmetric: the edge between 'b' and 'a'"),
        ("a,b,-1", "between 'a' and 'b' weighs -1"),
        ("source,target,weight/a,b,high", "row 2: 'high' is not a number"),
        ("source,target,weight/a,,1", "row 2.*empty cell"),
        ("source,target,weight", "no rows"),
        ("1,0,0,0/0,1,0,0/0,0,1,0/0,0,0,1", "devices' names above it"),
        ("a/b", "needs the columns"),
    ],
)
def test_a_bad_graph_is_refused_by_name(saved, text, message):
    with pytest.raises(InputError, match=rf"relations\.csv: .*{message}"):
        read_graph(saved(text))


@pytest.mark.parametrize(
    "text",
    [
        "device,group/1,north/02,north/c,south",
        "1.0,north/02,North/c,south",
        "Sites//Task;Note;Device/north;x;1/north;;02/south;;c",
        "site,device/north,1/north,02/south,c",
    ],
)
def test_an_assignment_is_read(saved, text):
    assert read_assignment(saved(text)) == {"1": "north", "02": "north", "c": "south"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,x/a,y", "row 2 puts 'a' in a second place"),
        ("a,x/b,NA", "where 'b' belongs"),
        ("a,x,1/b,y,2", "two columns"),
        ("device/a", "two columns"),
    ],
)
def test_a_bad_assignment_is_refused(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_assignment(saved(text))


def test_names_must_be_the_fleets(saved):
    def refusal(**options):
        with pytest.raises(InputError) as caught:
            check_names(Job(**options), ["a", "b"])
        return str(caught.value)

    edges, matrix = read_graph(saved("a,z")), read_graph(saved("a/1"))
    assert refusal(regularizer="graph", graph=edges).endswith("unknown devices: 'z'")
    assert refusal(regularizer="graph", graph=matrix).endswith("leaves out some devices: 'b'")
    assert refusal(regularizer="mean", groups={"a": "x"}).endswith("leaves out some devices: 'b'")
    assert refusal(tasks={"a": "x", "q": "x"}).endswith("unknown devices: 'q'")
    shared = {"a": "z", "b": "z"}
    assert refusal(regularizer="graph", graph=edges, tasks=shared).endswith("unknown tasks: 'a'")


def test_a_workbooks_weights_are_not_read_again_as_text(tmp_path):
    rows = [["source", "target", "weight"], ["a", "b", 1.125], ["b", "c", "2,5"]]
    graph = read_graph(workbook(tmp_path / "a.xlsx", edges=rows))
    assert [weight for _, _, weight in graph.entries] == [1.125, 2.5]


def test_devices_that_differ_in_letter_case_stay_apart(saved):
    job = Job(regularizer="graph", graph=read_graph(saved(",aB3,Ab3/Ab3,0,2/aB3,1,0")))
    assert given_omega(job, ["aB3", "Ab3"]).tolist() == [[1, 0], [0, 2]]
    assert read_assignment(saved("aB3,aB3/Ab3,Ab3")) == {"aB3": "aB3", "Ab3": "Ab3"}
