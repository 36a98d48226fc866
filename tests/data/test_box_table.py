import pytest

from seewhy.data.box_table import read_box_table
from seewhy.errors import DatasetError


def read_boxes(directory, text):
    (directory / "boxes.csv").write_text(text, encoding="utf-8", newline="")
    return read_box_table(directory / "boxes.csv")


@pytest.mark.parametrize(
    "text",
    [
        "path,x0,y0,x1,y1\na/1.jpg,10.5,20,1110,90\n",
        "a/1.jpg,10.5,20,1110,90",
        "\ufeffMy boxes;;;;\r\n\r\nPath;X0;Y0;X1;Y1\r\n;;;;\r\na\\1.jpg;10,5;20;1 110;90,0\r\n",
        'path,x0,y0,x1,y1\n"a/1.jpg","10,5",20,1.11E+03, 90\n',
        "y_max\tx_max\tfile\ty_min\tx_min\n90\t1110\ta/1.jpg\t20\t10.5\n",
        "image,x1,y1,x2,y2\na/1.jpg,10.5,20,1110,90\n",
        ",path,x,y,width,height\n0,a/1.jpg,10.5,20,1099.5,70\n",
        "filename,width,height,class,xmin,ymin,xmax,ymax\na/1.jpg,2000,100,cat,10.5,20,1110,90\n",
    ],
)
def test_csv_dialects_give_same_box(tmp_path, text):
    (row,) = read_boxes(tmp_path, text)
    assert (row.path, row.box) == (str(tmp_path / "a/1.jpg"), (10.5, 20, 1110, 90))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,x0,y0,x1,y1\n1.jpg,1,2,,4", "line 2: ''"),
        ("path,x0,y0,x1,y1\n1.jpg,1,2,nan,4", "line 2: 'nan'"),
        ("path,x0,y0,x1,y1\n1.jpg,1,5,2,30,40", "line 2 has more numbers"),
        ('path,x0,y0,x1,y1\n1.jpg,1,2,"1,250",40', "line 2: 1,250"),
        ("path;x0;y0;x1;y1\n1.jpg;1;2;1.250;40", r"line 2: 1\.250"),
        ("path,x0,y0,x1,y1\n1.jpg,0.1,0.2,0.5,1", "fractions"),
        ("path,cx,cy,w,h\n1.jpg,10,20,30,40", "'path', 'cx'"),
        ("path,label\n1.jpg,cat", "'path', 'label'"),
        ("", "no row"),
    ],
)
def test_ambiguous_table_raises_with_cause(tmp_path, text, message):
    with pytest.raises(DatasetError, match=message):
        read_boxes(tmp_path, text)
