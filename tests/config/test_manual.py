from docs import settings_page


def test_the_settings_page_is_current():
    assert settings_page.PAGE.read_text() == settings_page.page(), "run: python docs/settings_page.py"
